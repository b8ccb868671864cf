"""What is asked, and what is returned."""
