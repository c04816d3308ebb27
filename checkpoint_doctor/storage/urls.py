"""A URL that is safe to print. Nothing here imports fsspec."""

from ..core.secrets import NEXT_LINK, hide_secrets, url_without_credentials


class Url(str):
    """As text, this is the URL without its credentials, so it can go into any message. Only `full` has them.

    String methods and os.path give plain text, which has lost the credentials. Use `paths.join` and `paths.split`.
    """

    full: str

    def __new__(cls, full: str) -> "Url":
        url = super().__new__(cls, url_without_credentials(full))
        url.full = full
        return url

    @property
    def has_credentials(self) -> bool:
        return self.full != str(self)

    @property
    def is_chained(self) -> bool:
        return NEXT_LINK.search(self.full) is not None

    @property
    def is_http(self) -> bool:
        return self.startswith(("http://", "https://"))

    def joined(self, name: str) -> "Url":
        scheme, path, rest = self._parts()
        if path and not path.endswith("/"):
            path += "/"
        return Url(scheme + path + name + rest)

    def folder_and_name(self) -> tuple["Url", str]:
        scheme, path, rest = self._parts()
        folder, _, name = path.rpartition("/")
        return Url(scheme + folder + rest), name

    def _parts(self) -> tuple[str, str, str]:
        """The first link's `scheme://`, its path, and what follows that: a query, or the rest of a chain."""
        first = NEXT_LINK.split(self.full)[0]
        if self.is_http:
            first = first.partition("?")[0]
        scheme, separator, path = first.partition("://")
        return scheme + separator, path, self.full[len(first) :]


def hide_credentials(text: str) -> str:
    """A driver's message, which may quote a signed URL that it was redirected to."""
    return hide_secrets(text)
