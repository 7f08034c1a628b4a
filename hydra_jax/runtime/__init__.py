"""Devices, hosts, sharding, compiling and its cache."""
