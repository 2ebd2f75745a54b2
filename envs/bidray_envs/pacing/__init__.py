"""Multi-day campaigns under a PID controller, and the daily choice of its gains."""
