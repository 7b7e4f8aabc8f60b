# From the repository's root: docker build -f docker/Dockerfile -t duckbrain-proxy .

# Any image whose python3 is 3.11 or later and has the venv module.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
RUN python3 -m venv /opt/duckbrain-proxy
WORKDIR /src
COPY docker/requirements.txt ./
# --no-deps, so that nothing comes in that is not pinned. `pip check` below fails if that leaves one out.
RUN /opt/duckbrain-proxy/bin/pip install --no-cache-dir --no-deps --requirement requirements.txt
COPY README.md pyproject.toml ./
COPY duckbrain_proxy duckbrain_proxy
COPY outbox outbox
COPY proxy proxy
COPY docker/healthcheck.py /opt/duckbrain-proxy/healthcheck.py
COPY docker/launch.py ./
# chmod, as the checkout's umask may have kept files from other users.
RUN /opt/duckbrain-proxy/bin/pip install --no-cache-dir --no-deps . \
 && /opt/duckbrain-proxy/bin/pip check \
 && /opt/duckbrain-proxy/bin/pip uninstall --yes pip setuptools \
 && install -m 0755 launch.py /opt/duckbrain-proxy/bin/duckbrain-proxy \
 && chmod -R a+rX /opt/duckbrain-proxy

FROM ${BASE_IMAGE}
COPY --from=build /opt/duckbrain-proxy /opt/duckbrain-proxy
# A new named volume takes this folder's owner and mode.
RUN install -d -o 10001 -g 10001 -m 0700 /var/lib/duckbrain-proxy
VOLUME /var/lib/duckbrain-proxy
ENV PATH=/opt/duckbrain-proxy/bin:$PATH
# A variable, not a flag of `serve`, so that the commands of `docker exec` find the same outbox.
ENV DUCKBRAIN_PROXY_OUTBOX=/var/lib/duckbrain-proxy/outbox.db
USER 10001:10001
# The proxy still listens on loopback unless told otherwise: with host networking, 0.0.0.0 is the whole network.
EXPOSE 8765
HEALTHCHECK --interval=30s --timeout=10s --start-period=15s \
  CMD ["python3", "-I", "/opt/duckbrain-proxy/healthcheck.py"]
# No shell in between, so SIGTERM reaches the proxy.
ENTRYPOINT ["duckbrain-proxy"]
CMD ["serve"]
