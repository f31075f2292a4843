"""Reading a lab's tables in their original formats and layouts."""
