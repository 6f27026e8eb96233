"""What a trained network attends to, and the page that shows it."""
