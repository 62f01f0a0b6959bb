"""Loading, checking and calling a module. Needs neither torch nor a compiler."""
