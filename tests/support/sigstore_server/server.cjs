// Serves @sigstore/mock's Fulcio and Rekor on loopback, and prints their trust config as one line.
// It exits when its standard input is closed.
const crypto = require("node:crypto");
const http = require("node:http");
const mock = require("@sigstore/mock");

const generateKeyPair = () => crypto.generateKeyPairSync("ec", { namedCurve: "P-256" });
const sha256 = (data) => crypto.createHash("sha256").update(data).digest();
const describeHash = (data) => ({ algorithm: "sha256", value: sha256(data).toString("hex") });
const validFor = { start: "2020-01-01T00:00:00Z" };

// The mock expects the token in the body and a plain PEM request.
function adaptFulcioRequest(body, headers) {
  return {
    credentials: { oidcIdentityToken: headers.authorization.replace("Bearer ", "") },
    certificateSigningRequest: Buffer.from(body.certificateSigningRequest, "base64").toString(),
  };
}

// The mock logs the request body as it is, whereas Rekor logs its hashes.
function adaptRekorRequest(body) {
  const { envelope, verifiers } = body.spec.proposedContent;
  const { payload, signatures } = JSON.parse(envelope);
  const spec = {
    envelopeHash: describeHash(envelope),
    payloadHash: describeHash(Buffer.from(payload, "base64")),
    signatures: signatures.map(({ sig }) => ({ signature: sig, verifier: verifiers[0] })),
  };
  return { ...body, spec };
}

function buildTrustConfig(url, ca, ctlog, tlog) {
  const describeLog = ({ publicKey }) => ({
    baseUrl: url,
    hashAlgorithm: "SHA2_256",
    publicKey: { rawBytes: publicKey.toString("base64"), keyDetails: "PKIX_ECDSA_P256_SHA_256", validFor },
    logId: { keyId: sha256(publicKey).toString("base64") },
  });
  const services = [{ url, majorApiVersion: 1, validFor, operator: "mock" }];
  const certChain = { certificates: [{ rawBytes: ca.rootCertificate.toString("base64") }] };
  return {
    mediaType: "application/vnd.dev.sigstore.clienttrustconfig.v0.1+json",
    trustedRoot: {
      mediaType: "application/vnd.dev.sigstore.trustedroot+json;version=0.1",
      tlogs: [describeLog(tlog)],
      ctlogs: [describeLog(ctlog)],
      certificateAuthorities: [{ subject: { organization: "mock", commonName: "mock" }, uri: url, certChain, validFor }],
      timestampAuthorities: [],
    },
    signingConfig: {
      mediaType: "application/vnd.dev.sigstore.signingconfig.v0.2+json",
      caUrls: services,
      oidcUrls: [],
      rekorTlogUrls: services,
      rekorTlogConfig: { selector: "ANY" },
      tsaUrls: [],
      tsaConfig: { selector: "ANY" },
    },
  };
}

const server = http.createServer().listen(0, "127.0.0.1", async () => {
  const url = `http://127.0.0.1:${server.address().port}`;
  const ctlog = await mock.initializeCTLog(generateKeyPair());
  const ca = await mock.initializeCA(generateKeyPair(), ctlog);
  const tlog = await mock.initializeTLog(url, generateKeyPair());
  const routes = [
    [mock.fulcioHandler(ca), adaptFulcioRequest],
    [mock.rekorHandler(tlog), adaptRekorRequest],
  ];
  server.on("request", async (request, response) => {
    const route = routes.find(([handler]) => request.url.startsWith(handler.path));
    if (!route) return response.writeHead(404).end();
    const [handler, adaptRequest] = route;
    const body = JSON.parse(Buffer.concat(await request.toArray()));
    const mockResponse = await handler.fn(JSON.stringify(adaptRequest(body, request.headers)));
    response.writeHead(mockResponse.statusCode, { "Content-Type": "application/json" }).end(mockResponse.response);
  });
  console.log(JSON.stringify(buildTrustConfig(url, ca, ctlog, tlog)));
});
process.stdin.on("end", () => process.exit()).resume();
