"""The machine and the processes: devices, launchers, the mesh, signals and heartbeats."""
