// Runs a cgan model file in onnxruntime-web, without cgan itself. It uses no Node.js API.
import { InferenceSession, Tensor } from "onnxruntime-web";

const HASH_ENTRY_BYTES = 81;

/** Opens a model from `bytes`, the contents of its file as a Uint8Array. */
export async function open(bytes) {
  const text = new TextDecoder("latin1").decode(bytes);
  const metadata = JSON.parse(text.slice(text.lastIndexOf('{"format_version":'), -HASH_ENTRY_BYTES));
  const [zDim] = metadata.inputs.find(({ name }) => name === "z").shape;
  const session = await InferenceSession.create(bytes);

  function drawTruncatedNormal() {
    const z = Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
    return Math.abs(z) > (metadata.noise.truncation ?? Infinity) ? drawTruncatedNormal() : z;
  }

  function drawNoise() {
    const centered = Math.min(metadata.noise.truncation ?? 1, 1) * (Math.random() - 0.5);
    if (metadata.noise.distribution === "uniform") return 2 * centered;
    return metadata.noise.distribution === "uniform01" ? 0.5 + centered : drawTruncatedNormal();
  }

  function getLabel(name) {
    const { classes } = metadata;
    if (!classes.includes(name)) throw new Error(`Unknown class ${name}. Choose from ${classes.join(", ")}.`);
    return BigInt(classes.indexOf(name));
  }

  /** Returns a tensor [N, H, W, C] with one image per class name in `names`. */
  async function sample(names, z = Float32Array.from({ length: names.length * zDim }, drawNoise)) {
    const { image } = await session.run({
      z: new Tensor("float32", z, [names.length, zDim]),
      label: new Tensor("int64", BigInt64Array.from(names, getLabel), [names.length]),
    });
    return image;
  }

  return { classes: metadata.classes, sample };
}
