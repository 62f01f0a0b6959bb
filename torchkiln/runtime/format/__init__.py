"""Reading and writing module files and weights files. docs/format.md specifies them."""
