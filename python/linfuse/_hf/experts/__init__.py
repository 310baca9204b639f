"""The experts and routers of a mixture, on `moe`."""
