"""Small pieces that the compiler and the runtime share."""
