// Runs Perfetto's trace processor, as built for its web UI, on Node.
// Usage: node trace_processor.js FOLDER < requests > replies. Both are TraceProcessorRpcStream messages.
const fs = require("node:fs");
const path = require("node:path");
const vm = require("node:vm");

const folder = process.argv[2];
const read = (name) => fs.readFileSync(path.join(folder, path.basename(name)));

// The bundle expects to be a web worker, which fetches its WebAssembly synchronously.
class XMLHttpRequest {
  open(method, url) {
    this.url = url;
  }
  send() {
    this.status = 200;
    this.response = new Uint8Array(read(this.url)).buffer;
  }
}
const worker = {
  ...{ URL, TextDecoder, TextEncoder, Uint8Array, XMLHttpRequest, crypto, performance, setTimeout },
  WorkerGlobalScope: class {},
  console: new console.Console(process.stderr),
  location: { href: "file:///engine_bundle.js" },
};
worker.self = worker;
vm.runInNewContext(read("engine_bundle.js").toString(), worker);

const port = { postMessage: (reply) => process.stdout.write(Buffer.from(reply)) };
worker.onmessage({ data: port });

const PIECE = 1 << 20; // the engine's request buffer is of limited size
setTimeout(() => {
  const requests = fs.readFileSync(0);
  for (let start = 0; start < requests.length; start += PIECE) {
    port.onmessage({ data: new Uint8Array(requests.subarray(start, start + PIECE)) });
  }
});
