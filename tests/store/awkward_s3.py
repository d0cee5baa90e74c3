"""A stand-in for the S3 services that do not install: it stalls on demand, and has no bulk delete.

It checks no signature, but notes who signed each request. It is also an STS and a metadata service.
"""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

_DATE = "2020-01-01T00:00:00Z"
ROLE = {
    "AccessKeyId": "role-key",
    "SecretAccessKey": "made-up",
    "SessionToken": "made-up",
    "Expiration": "2999-01-01T00:00:00Z",
}


def _xml(name, fields):
    return f"<{name}>{''.join(f'<{k}>{v}</{k}>' for k, v in fields.items())}</{name}>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def _serve(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not url.path.startswith("/bucket"):
            return self._send(200, self._credentials(url.path, f"{url.query} {body}"))
        signed = re.search(r"Credential=(.*?)/\d+/(.*?)/", self.headers.get("Authorization", ""))
        self.server.signers.add(signed and signed.groups())
        marks = [mark for mark in ("list-type", "uploads", "uploadId", "delete") if mark in query]
        request = " ".join([self.command, *marks])
        if self._stalls(request):
            return None
        return self._send(*self._answer(request, url.path.removeprefix("/bucket/"), query, body))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _stalls(self, request):
        try:
            self.server.stalls.remove(request)
        except ValueError:
            return False
        self.close_connection = True
        self.rfile.read(1)  # Until the client hangs up.
        return True

    def _answer(self, request, key, query, body):
        objects, parts = self.server.objects, self.server.parts
        match request:
            case "POST delete":
                return 400, _xml("Error", {"Code": "NotImplemented", "Message": "No bulk delete"})
            case "GET list-type":
                after = query.get("continuation-token") or query.get("start-after", "")
                names = sorted(n for n in objects if n.startswith(query["prefix"]) and n > after)
                page = "".join(
                    _xml("Contents", {"Key": n, "Size": len(objects[n]), "LastModified": _DATE})
                    for n in names[:1000]
                )
                if names[1000:]:
                    page += f"<NextContinuationToken>{names[999]}</NextContinuationToken>"
                return 200, f"<ListBucketResult>{page}</ListBucketResult>"
            case "POST uploads":
                return 200, _xml("InitiateMultipartUploadResult", {"UploadId": 1})
            case "PUT uploadId":
                parts.setdefault(key, {})[int(query["partNumber"])] = body
            case "POST uploadId":
                objects[key] = b"".join(data for _, data in sorted(parts.pop(key).items()))
                return 200, _xml("CompleteMultipartUploadResult", {"ETag": 1})
            case "PUT":
                objects[key] = body
            case "DELETE":
                objects.pop(key, None)
            case _ if key not in objects:
                return 404, _xml("Error", {"Code": "NoSuchKey", "Message": "No such key"})
            case _ if span := re.findall(r"\d+", self.headers.get("Range", "")):
                first, last = map(int, span)
                where = f"bytes {first}-{last}/{len(objects[key])}"
                return 206, objects[key][first : last + 1], {"Content-Range": where}
            case _:
                return 200, objects[key]
        return 200, b""

    def _credentials(self, path, form):
        if action := re.search(r"Action=(\w+)", form):
            result = _xml(f"{action[1]}Result", {"Credentials": _xml("_", ROLE)[3:-4]})
            return f"<{action[1]}Response>{result}</{action[1]}Response>"
        return json.dumps(ROLE | {"Token": "made-up"}) if path.endswith("/role") else "role"

    def _send(self, status, body, headers=()):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        usual = {
            "Content-Length": len(body),
            "ETag": '"1"',
            "Last-Modified": self.date_time_string(),
        }
        for name, value in (usual | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:1])
            if not self._stalls("body"):
                self.wfile.write(body[1:])


@contextmanager
def awkward_s3():
    """Put a request such as "PUT uploadId" in `stalls`, and the next such one gets no answer."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.parts, server.stalls, server.signers = {}, {}, [], set()
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
