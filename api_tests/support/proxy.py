"""An nginx process that terminates TLS on a loopback port."""

import ssl
import subprocess
from contextlib import suppress

import httpx

from api_tests.support.servers import find_program
from api_tests.support.service import wait_until

_CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_max_body_size 0;
    client_body_temp_path temporary;
    fastcgi_temp_path temporary;
    proxy_temp_path temporary;
    scgi_temp_path temporary;
    uwsgi_temp_path temporary;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate certificate.pem;
        ssl_certificate_key key.pem;
        location / {{ return 404; }}
        {location}
    }}
}}
"""


class Nginx:
    def __init__(self, directory, port, location):
        self.directory = directory
        self.origin = f"https://127.0.0.1:{port}"
        self.certificate = directory / "certificate.pem"
        (directory / "nginx.conf").write_text(_CONFIGURATION.format(port=port, location=location))

    def __enter__(self):
        arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
        arguments += " -subj /CN=tests -addext subjectAltName=IP:127.0.0.1"
        arguments += " -keyout key.pem -out certificate.pem"
        openssl = [find_program("openssl"), *arguments.split()]
        subprocess.run(openssl, cwd=self.directory, check=True, capture_output=True)
        self.ssl_context = ssl.create_default_context(cafile=self.certificate)
        command = [find_program("nginx"), "-p", self.directory, "-c", "nginx.conf", "-e", "stderr"]
        self.process = subprocess.Popen(command)
        wait_until(lambda: self.process.poll() is not None or self._is_responding())
        assert self.process.poll() is None
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _is_responding(self):
        with suppress(httpx.TransportError):
            return httpx.get(self.origin, verify=self.ssl_context, timeout=60)
