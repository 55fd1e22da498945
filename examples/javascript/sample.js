// node sample.js MODEL CLASS... > strip.pnm
import { readFile } from "node:fs/promises";
import { open } from "./generator.js";

const [path, ...names] = process.argv.slice(2);
const generator = await open(await readFile(path));
const { dims: [count, height, width, channels], data, type } = await generator.sample(names.length ? names : generator.classes);
if (type !== "uint8") throw new Error("This example needs a model with uint8 output.");
process.stdout.write(`${channels === 1 ? "P5" : "P6"} ${width} ${count * height} 255\n`);
process.stdout.write(data);
