"""An eager-execution debugger and trace recorder."""
