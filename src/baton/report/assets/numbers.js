// Numbers as text. Rounding never makes a value read as another that it is compared with.

const MOST_DIGITS = 12; // as many as the data has

function rounded(value, digits) {
  if (value == null) return "–";
  const size = Math.abs(value);
  const text =
    size && (size < 1e-4 || size >= 1e9)
      ? Number(value.toPrecision(digits)).toExponential()
      : (value + 0).toLocaleString("en", { maximumSignificantDigits: digits });
  return text.replaceAll("-", "−");
}

/** Three digits, or enough to tell it from each value `among` and from a whole number. */
function number(value, among = []) {
  if (!value) return rounded(value, 1);
  const power = (size) => Math.floor(Math.log10(Math.abs(size)));
  let digits = Math.max(3, Math.abs(value) < 1e9 ? power(value) + 1 : 0);
  for (const other of [Math.round(value), ...among]) {
    if (other == null || other === value) continue;
    digits = Math.max(digits, power(value) - power(1.001 * (other - value)) + 1);
  }
  return rounded(value, Math.min(digits, MOST_DIGITS));
}

function percent(value, among = []) {
  const [own, ...others] = [value, ...among].map((each) => each && 100 * each);
  return value == null ? "–" : `${number(own, others)}%`;
}

const signed = (value, among) => (value > 0 ? "+" : "") + number(value, among);
const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
const total = (values) => values.reduce((sum, value) => sum + (value ?? 0), 0);
const when = (seconds) =>
  new Date(1000 * seconds).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
