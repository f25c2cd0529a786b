"""The controller, which takes the node of a `hardware` verdict out of service."""
