# Orion and Albireo, for evaluation on one machine. See docs/operations.md.
# Untested: this file has not been run with a Docker engine.

services:
  albireo:
    build: .
    environment:
      # From `albireo token`. It defaults to empty, so that the container can run that command to generate a token.
      ALBIREO_TOKEN: ${ALBIREO_TOKEN:-}
    ports: ["127.0.0.1:5050:5050"]
    volumes: ["albireo:/data"]

  orion:
    image: telefonicaiot/fiware-orion:4.7.0
    command: -dbURI mongodb://mongodb -multiservice
    depends_on:
      mongodb: {condition: service_healthy}
    ports: ["127.0.0.1:1026:1026"]

  mongodb:
    image: mongo:8.0
    healthcheck:
      test: ["CMD", "mongosh", "--quiet", "--eval", "db.runCommand('ping')"]
      interval: 5s
      retries: 12
    volumes: ["mongodb:/data/db"]

volumes:
  albireo:
  mongodb:
