"""Running a torch module's linear layers on the server. `options` alone is free of torch."""
