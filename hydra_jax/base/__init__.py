"""What every other package needs: errors, the console, safe writes, caches and the Hub. It imports no JAX."""
