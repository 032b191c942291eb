"""CPU kernels. They check no bounds: the public functions that call them do."""
