# A server for CPUs. docs/deployment.md has the commands.
ARG PYTHON=3.13

# The full image has g++.
FROM python:${PYTHON} AS build
# Extras to install, such as otel,video.
ARG EXTRAS=""
WORKDIR /source
COPY . .
RUN python -m venv /opt/stoker && /opt/stoker/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM python:${PYTHON}-slim
RUN useradd --uid 10001 --user-group --home-dir /cache --create-home stoker
COPY --from=build /opt/stoker /opt/stoker
ENV PATH=/opt/stoker/bin:$PATH HF_HOME=/cache/huggingface STOKER_CACHE_DIR=/cache/stoker
USER 10001
WORKDIR /cache
VOLUME /cache
EXPOSE 8000

# The start period allows for a download. The first 200 ends it.
HEALTHCHECK --start-period=10m --interval=10s --timeout=5s CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]

# No shell stands between, so SIGTERM reaches the server and it drains.
ENTRYPOINT ["stoker", "serve", "--host", "0.0.0.0"]
