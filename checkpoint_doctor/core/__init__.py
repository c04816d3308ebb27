"""The plain data that joins the other packages."""
