"""Ask a transformer for a thumbnail, as the principal `physician`: python examples/resize.py https://127.0.0.1:8443"""

import base64
import io
import ssl
import sys
import uuid

import httpx
from PIL import Image

photo = io.BytesIO()
Image.new("RGB", (640, 480), "teal").save(photo, "PNG")
part = {"raw": base64.b64encode(photo.getvalue()).decode(), "mediaType": "image/png"}
job = {"transform": {"op": "resize", "size": 128}}
message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [part], "metadata": job}

tls = ssl.create_default_context(cafile="home/ca.pem")
tls.load_cert_chain("home/principals/physician/cert.pem", "home/principals/physician/key.pem")
call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
reply = httpx.post(sys.argv[1], json=call, headers={"A2A-Version": "1.0"}, verify=tls, timeout=60)

(output,) = reply.json()["result"]["message"]["parts"]
print(Image.open(io.BytesIO(base64.b64decode(output["raw"]))).size)  # (128, 96)
