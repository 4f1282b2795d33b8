# The page's files are joined into one string, which lab/report/report.cpp fills in.
filesystem = import('fs')
page = filesystem.read('page.html')
foreach part : [
  'page.css',
  'draw.js',
  'save.js',
  'charts.js',
  'tensors.js',
  'compare.js',
  'bench.js',
  'lesson.js',
  'page.js',
]
  page = page.replace('{{' + part + '}}', filesystem.read(part))
endforeach
configure_file(input: 'page.h.in', output: 'page.h', configuration: {'PAGE': page})
