// Streams an answer through a client that is generated from protos/ when the script starts.
//
//   npm install && node generate.mjs [ADAPTER]
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const protos = fileURLToPath(new URL("../../../protos", import.meta.url));
const definition = protoLoader.loadSync("loradock/v1/executor.proto", { includeDirs: [protos], defaults: true });
const { ExecutorService } = grpc.loadPackageDefinition(definition).loradock.v1;

const { LORADOCK_ADDRESS = "127.0.0.1:50051", LORADOCK_API_KEY } = process.env;
const adapter = process.argv[2] ?? "example";

const metadata = new grpc.Metadata();
metadata.set("loradock-adapter", adapter.split("@")[0]); // for a proxy in front of several executors
if (LORADOCK_API_KEY) metadata.set("authorization", `Bearer ${LORADOCK_API_KEY}`);

const request = {
  adapter,
  chat: { messages: [{ role: "user", content: "What is the capital of France?" }] },
  temperature: 0,
  maxTokens: 32,
};

const client = new ExecutorService(LORADOCK_ADDRESS, grpc.credentials.createInsecure());
try {
  for await (const { choices, usage } of client.generateStream({ request }, metadata)) {
    for (const choice of choices) process.stdout.write(choice.text);
    if (usage) console.log(`\n(${usage.completionTokens} tokens)`);
  }
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
