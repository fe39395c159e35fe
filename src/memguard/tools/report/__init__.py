"""What people read: notices, tables and the HTML report."""
