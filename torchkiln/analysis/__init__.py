"""What can be read from `kiln` ops. The passes and the lowerings both ask."""
