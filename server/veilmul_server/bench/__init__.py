"""The parts of `veilmul bench` that run on the server's side, each in a process of its own."""
