FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv /opt/cgan && /opt/cgan/bin/pip install --no-cache-dir '/source[cpu]'

FROM python:3.11-slim
COPY --from=build /opt/cgan /opt/cgan
ENV PATH=/opt/cgan/bin:$PATH
USER 65534:65534
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/v2/health/ready')"]
ENTRYPOINT ["cgan", "serve", "--host", "0.0.0.0"]
