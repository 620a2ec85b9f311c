# `docker compose up` serves http://127.0.0.1:8000 to this machine only.
services:
  evalsvc:
    build:
      context: .
      dockerfile: docker/Dockerfile
    environment:
      # The container must listen on every address of its own for the port to be published.
      EVALSVC_OPEN_WITHOUT_TOKEN: "true"
      # The name by which other services in this file reach it.
      EVALSVC_ALLOWED_HOSTS: evalsvc
    ports:
      # Without "127.0.0.1:", the whole network could use the service.
      - "127.0.0.1:8000:8000"
    volumes:
      - data:/data

volumes:
  data:
