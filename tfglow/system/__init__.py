"""What tfglow asks of the machine: its files, its cores and memory, its terminal, and the other ranks."""
