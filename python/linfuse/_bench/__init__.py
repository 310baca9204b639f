"""What `linfuse bench` runs on. The command is public, and these modules are not."""
