"""Finding, building, storing and loading a call's kernel. Nothing here imports TVM."""
