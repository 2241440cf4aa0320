# From the project's root: docker build -f cluster/kubernetes/Dockerfile -t dgd .
FROM python:3.13-slim
COPY pyproject.toml README.md /src/
COPY dgd /src/dgd
RUN pip install --no-cache-dir "/src[s3,cluster]"
ENV NUMBA_CACHE_DIR=/tmp/numba
USER 1000
