"""The tests, in folders that mirror the source. `support` has the oracles, the random draws and the CUDA emulator."""
