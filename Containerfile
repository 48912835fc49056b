# The client alone: podman build -t llmbench .   (or: docker build -f Containerfile -t llmbench .)
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN deploy/static.sh /dist

# Not an empty image: --serve needs a shell, and `kubectl cp` needs tar.
FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /dist/llmbench /usr/local/bin/
RUN install -d -o 1000 -g 1000 /work
USER 1000:1000
WORKDIR /work
ENTRYPOINT ["llmbench"]
