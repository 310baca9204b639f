"""What reading adapters and checkpoints share: finding files, parsing them, and naming faults."""
