// Writes figures as text. One that is not known is a dash, never a zero.

const known = write => value => (value == null ? "–" : write(value));

export const count = known(value => value.toLocaleString());
export const rate = known(value => value.toLocaleString(undefined, { maximumSignificantDigits: 3 }));
export const size = known(bytes =>
  bytes && bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(1)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);

export const duration = known(seconds => {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${Number(seconds.toFixed(1))} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Number((seconds / 3600).toFixed(1))} h`;
});

/** Write a time in Unix seconds, with its date unless that is today. */
export function moment(seconds) {
  const date = new Date(seconds * 1000);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

export const explain = finding => (finding.fix ? `${finding.message}\nFix: ${finding.fix}` : finding.message);
export const join = (...parts) => parts.filter(Boolean).join(" · ");
