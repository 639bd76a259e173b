# The same image as `cargo xtask dist`, for a machine with Docker and no Rust. In the checkout:
#
#   docker build -f deploy/Dockerfile -t enforcer:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo xtask dist

FROM scratch
COPY --from=build /src/target/dist/root/ /
ENV PATH=/usr/bin
ENTRYPOINT ["enforcer"]
