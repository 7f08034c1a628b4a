"""Where a run computes: the devices that it asks for, the hosts that hold them, and how arrays lie on them."""
