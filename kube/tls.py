"""Makes a TLS client accept the certificates that kubectl and other Go programs accept."""

import ssl


def relax_to_go_verification(context: ssl.SSLContext) -> ssl.SSLContext:
    """Change `context` and return it. Signatures, dates and the server's name are still verified."""
    # Go trusts every certificate of a bundle, while OpenSSL wants the chain to end in a self-signed one.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    # Python 3.13 turned this on. It refuses a CA without key identifiers, such as an older EKS cluster's.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
