"""Files behind a URL, through fsspec. It is imported only when the first URL is used."""
