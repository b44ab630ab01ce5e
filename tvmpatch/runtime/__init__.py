"""What every backend needs of the system: C compilers, libraries, the disk cache, files and clocks."""
