// A tool round trip with Vercel's AI SDK: node with_vercel.mjs URL whole|stream. It prints the last answer.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, mode] = process.argv.slice(2);
const weather = tool({
  description: "The weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `Heavy snow in ${city}`,
});
const result = await (mode === "stream" ? streamText : generateText)({
  model: createOpenAI({ baseURL: `${url}/v1` })("agent"),
  prompt: "What is the weather in Paris?",
  tools: { weather },
  stopWhen: stepCountIs(3),
});
console.log(await result.text);
