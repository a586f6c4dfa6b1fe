// The Copy button's click handler. An attribute holds it, so it uses no double quotes.
// Without HTTPS or localhost there is no clipboard object, and the selection is copied instead.
const text = this.parentElement.querySelector('pre');
const done = () => { this.textContent = 'Copied'; };
const select = () => {
  getSelection().selectAllChildren(text);
  if (document.execCommand('copy')) done();
};
if (navigator.clipboard) navigator.clipboard.writeText(text.textContent).then(done, select);
else select();
