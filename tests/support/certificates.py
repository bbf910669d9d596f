"""Self-signed certificates for 127.0.0.1, each of which is also its own authority."""

import ssl
import subprocess


def write_certificate(folder, name):
    """Returns the paths of the certificate and its key."""
    subprocess.run(
        f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN={name} "
        f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem".split(),
        cwd=folder,
        check=True,
        capture_output=True,
    )
    return folder / f"{name}.pem", folder / f"{name}.key"


def client_context(authority, identity=None):
    """Trusts `authority`, and shows the certificate and key in `identity`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(authority)
    if identity:
        context.load_cert_chain(*identity)
    return context
