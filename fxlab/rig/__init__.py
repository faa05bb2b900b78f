"""What hazards, workloads and studies are written with. All of it runs in the child."""
