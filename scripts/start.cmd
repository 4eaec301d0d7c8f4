@echo off
rem Runs `clpool` with these arguments, setting it up on first use. With none, checks and benchmarks a built-in network.
setlocal
for %%f in ("%~dp0..") do set "root=%%~ff"
call "%root%\scripts\environment.cmd" "chess,go,http,plot"
if errorlevel 1 exit /b 1

if "%~1"=="" goto demonstrate
"%venv%\Scripts\clpool.exe" %*
exit /b %errorlevel%

:demonstrate
"%venv%\Scripts\clpool.exe" check builtin:chess-6x64
if errorlevel 1 exit /b 1
echo.
"%venv%\Scripts\clpool.exe" bench builtin:chess-6x64
exit /b %errorlevel%
