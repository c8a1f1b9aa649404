"""The units and the example configuration that `runstow service install` starts from."""
