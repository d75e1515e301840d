# docker build --build-arg EXTRA=tpu --tag callwright:tpu .
FROM python:3.13-slim-bookworm

# tpu, cuda or cuda12. The wheels carry libtpu or CUDA, so the host needs only its driver.
ARG EXTRA
# pip only warns of an unknown extra, which would leave an image that runs on the CPU.
RUN case "$EXTRA" in tpu | cuda | cuda12) ;; *) echo "EXTRA must be tpu, cuda or cuda12" >&2; exit 1 ;; esac \
    && useradd --uid 1000 --create-home callwright \
    && install --directory --owner callwright /cache

RUN --mount=type=bind,target=/source,rw \
    pip install --no-cache-dir --constraint /source/constraints.txt "/source[$EXTRA,otel,valkey,video]"

# A number, so that Kubernetes can tell that it is not root.
USER 1000
# One volume then keeps both downloads and compiled steps.
ENV XDG_CACHE_HOME=/cache
EXPOSE 8000
ENTRYPOINT ["callwright"]
CMD ["--help"]
