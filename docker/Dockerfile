# Build from the top of the repository: docker build --file docker/Dockerfile --tag evalsvc .

# Any Debian-like image with Python 3.15 or later and its venv module.
ARG BASE_IMAGE=python:3.15-slim


# Apart from the package, so that a change to the source reuses this large layer.
FROM ${BASE_IMAGE} AS dependencies
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN python3 -m venv /opt/venv \
    && python3 -c "import tomllib; \
project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['postgresql'], sep='\n')" \
        > requirements.txt \
    && /opt/venv/bin/pip install --only-binary :all: \
        --constraint constraints.txt --requirement requirements.txt


FROM dependencies AS package
COPY README.md LICENSE ./
COPY evalsvc evalsvc
RUN /opt/venv/bin/pip install --no-deps --no-warn-script-location --root /package .


FROM ${BASE_IMAGE} AS service
RUN groupadd --gid 10001 evalsvc \
    && useradd --uid 10001 --gid 10001 --create-home --shell /usr/sbin/nologin evalsvc \
    && install --directory --owner evalsvc --group evalsvc /data /var/cache/numba
COPY --from=dependencies /opt/venv /opt/venv
COPY --from=package /package/opt/venv /opt/venv

COPY docker/entrypoint.sh /usr/local/bin/with-kernels

# The cache is keyed on the CPU, so kernels built for the build machine's would be compiled again
# on any other. The image holds a generic set and one for AVX2, and the entry point chooses.
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    NUMBA_CACHE_DIR=/var/cache/numba \
    NUMBA_CPU_NAME=generic \
    EVALSVC_DATA_DIR=/data
USER 10001:10001
WORKDIR /home/evalsvc
RUN compile="from evalsvc.evaluation.warm_up import warm_up; warm_up()" \
    && python -c "$compile" \
    && with-kernels python -c "$compile"

VOLUME /data
EXPOSE 8000
# http.client, unlike urllib, ignores any proxy that the container inherits.
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["with-kernels"]
# This refuses to start until the environment says who gets in: see docker-compose.yml.
CMD ["evalsvc", "serve", "--host", "0.0.0.0", "--port", "8000"]
