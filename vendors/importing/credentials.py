"""Recognizes text that may hold a credential, which `kubectl gpu import` then does not print."""

import re

_NAME = "passw(or)?d|passphrase|secret|token|credentials?|authorization|(api|access|private)[_.-]?key"
_CREDENTIAL = re.compile(
    "|".join(
        (
            r"://[^\s/]{0,512}@",
            r"(?<![\w.%+-])[\w.%+-]{1,128}:[^\s/@:]{1,256}@(?!sha256:)[\w\[]",  # A proxy may have no scheme.
            rf"({_NAME})[\"']?[ \t]{{0,8}}[=:][ \t]{{0,8}}[^\s=]",
            r"(?m:^[ \t]{0,8}(machine .{1,256} )?password[ \t])",
            r"[?&](key|auth|sig|signature)=",
            # Hosted package repositories put an access token into the URL's path.
            r"://\S{0,256}/(?=[a-z]{0,64}[0-9])[a-z0-9]{16}",
            "PRIVATE KEY",
        )
    ),
    re.IGNORECASE,
)


def holds_credential(text: str) -> bool:
    """This errs towards true, because withheld text costs the user only a copy by hand."""
    return _CREDENTIAL.search(text) is not None
