"""What the ops share. No op imports from another op's backend."""
